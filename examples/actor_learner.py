"""Two actors play a game, and a learner trains on it. Nothing here knows of shmpool.

    SHMPOOL=1 python examples/actor_learner.py

The game shows four numbers, and pays 1 for pointing at the largest. The actors read the learner's
weights from shared memory, and send what they saw and did through a queue.
"""

from multiprocessing.queues import Queue
from multiprocessing.synchronize import Event

import torch
import torch.multiprocessing as mp
from torch import nn

ACTORS, ROLLOUTS, GAMES = 2, 150, 256


def act(seed: int, policy: nn.Module, queue: Queue, learned: Event) -> None:
    torch.manual_seed(seed)
    for _ in range(ROLLOUTS):
        seen = torch.randn(GAMES, 4)
        with torch.no_grad():
            actions = torch.multinomial(policy(seen).softmax(1), 1).squeeze(1)
        queue.put((seen, actions, (actions == seen.argmax(1)).float()))
    learned.wait()  # Stock torch loses the unread tensors of a process that has exited.


def learn(policy: nn.Module, queue: Queue) -> None:
    for step in range(ACTORS * ROLLOUTS):
        seen, actions, rewards = queue.get()
        surprise = nn.functional.cross_entropy(policy(seen), actions, reduction="none")
        policy.zero_grad()
        (surprise * (rewards - rewards.mean())).mean().backward()
        with torch.no_grad():
            for parameter in policy.parameters():
                parameter -= 3 * parameter.grad
        if step % 50 == 0 or step == ACTORS * ROLLOUTS - 1:
            print(f"step {step}: reward {rewards.mean():.2f}")


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    policy = nn.Linear(4, 4).share_memory()
    queue, learned = mp.Queue(maxsize=4), mp.Event()
    actors = [
        mp.Process(target=act, args=(seed, policy, queue, learned), daemon=True)
        for seed in range(ACTORS)
    ]
    for actor in actors:
        actor.start()
    learn(policy, queue)
    learned.set()
    for actor in actors:
        actor.join()


if __name__ == "__main__":
    main()
