import pytest

from dmon.model.headline import MetricChoice
from dmon.model.metric_names import goal_of, meant_by, reward_among
from tests import logs


@pytest.mark.parametrize(
    ("logged", "reward"),
    [
        ("reward_std rewards/format/mean rewards/format/std reward kl", "reward"),
        ("charts/episodic_length charts/episodic_return charts/sps", "charts/episodic_return"),
        ("critic/returns/mean critic/rewards/max critic/rewards/mean", "critic/rewards/mean"),
        ("eval/mean_reward rollout/ep_len_mean rollout/ep_rew_mean", "rollout/ep_rew_mean"),
        ("objective/non_score_reward objective/rlhf_reward", "objective/rlhf_reward"),
        ("episode_reward_max episode_reward_mean", "episode_reward_mean"),
        ("rewards/chosen rewards/rejected rewards/accuracies rewards/margins", None),
        ("reward_loss reward_scale timing_s/reward return_code num_return_sequences", None),
    ],
)
def test_the_reward_is_told_from_its_spread_and_its_parts(logged, reward):
    assert reward_among(logged.split()) == reward


@pytest.mark.parametrize(
    ("names", "goal"),
    [
        ("eval_accuracy val/acc1 top5 eval_f1 rougeL mAP pass@1 reward tokens_per_s", "max"),
        ("loss eval_loss val_ppl eval_wer top1_error reward_loss rmse", "min"),
        ("entropy kl reward_std lr grad_norm epoch loss_scale rewards/rejected", None),
    ],
)
def test_a_name_says_which_way_is_better_or_nothing(names, goal):
    assert {name: goal_of(name) for name in names.split()} == dict.fromkeys(names.split(), goal)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("eval/accuracy", ["eval_accuracy"]),
        ("train/loss", ["loss"]),
        ("val_loss", ["eval_loss"]),
        ("SPS", ["charts/sps"]),
        ("mean", ["a/mean", "b/mean"]),
        ("accuracy", []),
    ],
)
def test_a_metric_is_found_by_the_name_that_the_script_gave_it(typed, meant):
    assert meant_by(typed, ["loss", "eval_loss", "eval_accuracy", "charts/sps", "a/mean", "b/mean"]) == meant


def test_the_key_turns_the_goal_round_and_then_goes_back_to_the_default():
    first = MetricChoice.after(MetricChoice("other", "min"), "eval_loss")
    second = MetricChoice.after(first, "eval_loss")
    assert (first.goal, second.goal, MetricChoice.after(second, "eval_loss")) == ("min", "max", None)


def test_without_a_reward_it_is_the_loss(tmp_path):
    logs.write_run(tmp_path, 1, 5, change=lambda rank, step: {"metrics": {"accuracy": 0.5}})
    found = logs.snapshot(tmp_path).headline
    assert (found.name, found.goal, found.chosen) == ("loss", "min", False)
