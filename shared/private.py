"""The weights of the edge's layers, which the user may have fine-tuned and keeps from the cloud."""

from midspan.shared.deployment import Deployment
from midspan.shared.weights import Weights


def edge_weights(deployment: Deployment) -> Weights:
    return Weights(deployment.checkpoint)
