import copy
import math
import random
import sys
import time

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12


class Arena:
    def __init__(self):
        self.rocks = [(random.uniform(0, 10), random.uniform(0, 10)) for _ in range(30)]
        self.x = self.y = 5.0

    def observe(self):
        beams = []
        for k in range(32):
            dx, dy, d = math.cos(k * math.pi / 16), math.sin(k * math.pi / 16), 0.0
            while d < 3 and not any(
                math.hypot(self.x + d * dx - a, self.y + d * dy - b) < 0.2 for a, b in self.rocks
            ):
                d += 0.1
            beams.append(d / 3)
        return torch.tensor(beams)

    def step(self, action):
        dx, dy = [(1, 0), (-1, 0), (0, 1), (0, -1)][action]
        self.x, self.y = (self.x + 0.2 * dx) % 10, (self.y + 0.2 * dy) % 10
        obs = self.observe()
        return obs, obs.min().item()


random.seed(0)
env = Arena()
q = nn.Sequential(nn.Linear(32, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 4))
target = copy.deepcopy(q)
opt = torch.optim.Adam(q.parameters(), 3e-4)
N = 10000
S, A, R, S2 = torch.zeros(N, 32), torch.zeros(N, 1, dtype=torch.long), torch.zeros(N), torch.zeros(N, 32)
obs = env.observe()
step, start = 0, time.perf_counter()
while time.perf_counter() - start < SECONDS:
    step += 1
    with torch.no_grad():
        action = random.randrange(4) if random.random() < 0.3 else q(obs).argmax().item()
    nxt, reward = env.step(action)
    k = (step - 1) % N
    S[k], A[k], R[k], S2[k] = obs, action, reward, nxt
    obs = nxt
    idx = torch.randint(min(step, N), (128,))
    with torch.no_grad():
        goal = R[idx] + 0.95 * target(S2[idx]).amax(1)
    loss = F.smooth_l1_loss(q(S[idx]).gather(1, A[idx]).squeeze(1), goal)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 200 == 0:
        target.load_state_dict(q.state_dict())
print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
