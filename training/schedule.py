"""The curriculum: short sequences, where looking back is learnt cheaply, then long ones.

The draft head learns from short sequences only. That is cheap, and leaves it wrong often enough to exercise rollback.
"""

from training.batches import Lesson

# Each stage's steps, and the lessons that it takes in turn.
STAGES = (
    (600, [Lesson(16, 64, quiz_fraction=0.3)]),
    (600, [Lesson(8, 128, quiz_fraction=0.5)]),
    (600, [Lesson(4, 256, quiz_fraction=0.7), Lesson(8, 128, quiz_fraction=0.4, drafts=1)]),
    (
        600,
        [
            Lesson(2, 512, quiz_fraction=1),
            Lesson(4, 256, quiz_fraction=0.4, drafts=3),
            Lesson(2, 704, quiz_fraction=0.2),
        ],
    ),
    (
        3000,
        [
            Lesson(1, 2560, quiz_fraction=1),
            Lesson(2, 704, quiz_fraction=0),
            Lesson(2, 1024, quiz_fraction=0.8),
            Lesson(1, 1536, quiz_fraction=0.6),
            Lesson(6, 128, quiz_fraction=0.5, drafts=3),
        ],
    ),
)
LESSONS = [lessons[step % len(lessons)] for steps, lessons in STAGES for step in range(steps)]
WARM_UP_STEPS = 30
COOL_DOWN_STEPS = 2400


def learning_rate_fraction(step: int) -> float:
    return min((step + 1) / WARM_UP_STEPS, 1, (len(LESSONS) - step) / COOL_DOWN_STEPS)
