import pytest

from tests.parsers.reading import read


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("Episode {n}\tLast reward: 9.00\tAverage reward: {n}.50", "average_reward"),
        ("episode: {n}, return: {n}.5, length: 200", "return"),
        ("Episode {n} | steps: {erratic} | reward: {n}.5", "reward"),
        ("Update {n}/100: reward={n}.5 +/- 3.1", "reward"),
        ("timesteps={n} reward={n}.5", "reward"),
        ("iteration {n}\n  mean reward: {n}.5\n  entropy: 0.2", "mean_reward"),
        ("{{'reward': {n}.5, 'kl': 0.1, 'epoch': 0.{n}}}", "reward"),
        ("Episode {n}\tAverage Score: {n}.5", "average_score"),
        ("step {n} accuracy {n}.5", "accuracy"),
        ("epoch {n} train_acc=1.0 val_acc={n}.5", "val_acc"),
    ],
)
def test_a_reward_or_an_accuracy_makes_a_series(line, name):
    log = read("".join(line.format(n=n, erratic=n * 37 % 50) + "\n" for n in range(1, 9)))
    assert log.get(name) == {n: n + 0.5 for n in range(1, 9)} and not log.get("loss")


@pytest.mark.parametrize(
    "text",
    [
        "gamma: 0.99, reward_scale: 1.0\n",
        "epoch 0 grad_acc 4\n",
        "reward: 1.0\n" * 5,
        "episode 3 of the series is 40 minutes\n" * 5,
    ],
)
def test_a_setting_or_a_remark_makes_none(text):
    assert not any(read(text).series.values())


def box(**groups):
    rows = []
    for group, values in groups.items():
        rows += [f"| {group + '/':<18} | {'':<8} |", *(f"|    {k:<15} | {v:<8} |" for k, v in values.items())]
    return "\n".join(["-" * 33, *rows, "-" * 33, ""])


@pytest.mark.parametrize("train", [{"loss": 0.25}, {"n_updates": 7}])
def test_grouped_boxes_count_timesteps_and_keep_evaluation_apart(train):
    text = "".join(
        box(rollout={"ep_rew_mean": n + 0.5}, time={"iterations": n, "total_timesteps": 64 * n}, train=train)
        for n in range(1, 6)
    )
    log = read(text + box(eval={"mean_reward": 9.5}, time={"total_timesteps": 330}))
    assert log.get("rollout/ep_rew_mean") == {64 * n: n + 0.5 for n in range(1, 6)}
    assert log.get("eval/mean_reward") == {330: 9.5}
    assert read(text.replace("\n", "  \n")).get("rollout/ep_rew_mean") == log.get("rollout/ep_rew_mean")
