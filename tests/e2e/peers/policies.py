"""Scripted policies whose recordings the peers learn from."""

import numpy as np


def balancer():
    """CartPole: mostly pushes the cart under the pole, and at random when the pole is nearly upright."""

    def policy(observations):
        lean = np.asarray(observations) @ np.array([0.1, 0.5, 10.0, 2.0])
        return {"logits": np.stack([-2 * lean, 2 * lean], axis=1).astype(np.float32)}

    return policy
