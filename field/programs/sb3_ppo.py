"""Train PPO on CartPole with Stable-Baselines3."""

import json
import math
import sys
import time
from pathlib import Path

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.logger import configure

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 2880
torch.set_num_threads(1)

model = PPO("MlpPolicy", "CartPole-v1", n_steps=2048, batch_size=64, n_epochs=10, seed=0, device="cpu")
model.set_logger(configure("logs", ["csv"]))

# The library's callbacks follow the environment's steps, so the clock hangs on the optimizer.
ends = []
model.policy.optimizer.register_step_post_hook(lambda *_: ends.append(time.perf_counter()))

# PPO learns in whole rollouts, so the steps are rounded up to a multiple of 320.
steps_per_rollout = model.n_epochs * model.n_steps // model.batch_size
model.learn(total_timesteps=math.ceil(steps / steps_per_rollout) * model.n_steps)

print("mean reward", sum(episode["r"] for episode in model.ep_info_buffer) / len(model.ep_info_buffer))
print("checksum", sum(p.double().abs().sum().item() for p in model.policy.parameters()))
mean_step_ms = 1000 * (ends[-1] - ends[4]) / (len(ends) - 5)
Path("clock.json").write_text(json.dumps({"steps": len(ends), "mean_step_ms": mean_step_ms}))
