import pytest

from midspan.shared.split.cache_groups import group_layers

FIVE_OF_SIX = [512] * 5 + [0]


@pytest.mark.parametrize(
    ("windows", "groups"),
    [
        ([0] * 30, (0,)),
        ([4096] * 32, (4096,)),
        ([4096, 0] * 13, (0, 4096)),
        (FIVE_OF_SIX * 8, (0, 512, 512, 512, 512, 512)),
        ((FIVE_OF_SIX * 5)[:26], (0, 512, 512, 512, 512, 512)),
        ([0] * 21 + [64] * 7, (0, 0, 0, 64)),
        ([0] + [64] * 40, (0, *[64] * 7)),
        ([16, 64], (64,)),
    ],
)
def test_layers_fall_into_groups_in_about_their_ratio(windows, groups):
    assert group_layers(windows) == groups
