"""The control plane: connections to NATS, logins and listening sockets."""
