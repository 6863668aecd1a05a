"""Which pods take traffic in a canary's step. Each ready pod gets an equal share of new connections."""


def pods_for_share(percent: int, new: int, old: int) -> tuple[int, int]:
    """How many new pods and how many old ones come nearest to this share, with at least one of each.

    No old pod leaves until every new one has joined, so there are never fewer ways in than before.
    """
    choices = [(joined, old) for joined in range(1, new + 1)] + [(new, left) for left in range(old - 1, 0, -1)]
    return min(choices, key=lambda pods: abs(100 * pods[0] / sum(pods) - percent))
