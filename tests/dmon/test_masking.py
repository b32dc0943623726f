import pytest

from dmon.masking import masked, masked_settings

KEY = "hf_" + "a1B2" * 9


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"401 for {KEY} at the hub", "401 for *** at the hub"),
        ("+ export WANDB_API_KEY=0123abcd4567 A=1", "+ export WANDB_API_KEY=*** A=1"),
        ("Namespace(lr=0.1, hub_token='a b', seed=1)", "Namespace(lr=0.1, hub_token='***', seed=1)"),
        ('{"password": "hunter", "n": 2}', '{"password": "***", "n": 2}'),
        ("env['AWS_SECRET_ACCESS_KEY'] = 'abc/def'", "env['AWS_SECRET_ACCESS_KEY'] = '***'"),
        ("train.py --api-key abc123 --lr 1", "train.py --api-key *** --lr 1"),
        (
            "Command '['hf', '--token', 'abc', '--lr', '1']'",
            "Command '['hf', '--token', '***', '--lr', '1']'",
        ),
        (r'"{\"api_key\": \"abc\"}"', r'"{\"api_key\": \"***\"}"'),
        ("curl -u bob:abc host", "curl -u *** host"),
        ("{'h': 'Bearer abc', 'n': 1}", "{'h': 'Bearer ***', 'n': 1}"),
        ("db_password: hunter", "db_password: ***"),
        ("Authorization: Basic dXNlcg==", "Authorization: Basic ***"),
        (
            "GET https://me:pw@host/a?token=abc&X-Amz-Signature=9f&b=1",
            "GET https://***@host/a?token=***&X-Amz-Signature=***&b=1",
        ),
        ("wandb login " + "0a" * 20, "wandb login ***"),
    ],
)
def test_a_secret_is_hidden_and_the_rest_of_its_line_stays(text, shown):
    assert masked(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=512 tokenizer=gpt2 eos_token='</s>'",
        "hub_token=None",
        "ms/token: 0.41",
        "KeyError: 'labels'",
    ],
)
def test_what_only_sounds_like_a_secret_stays(text):
    assert masked(text) == text


def test_a_setting_is_masked_by_its_name_or_its_value():
    settings = {"wandb/api_key": "abc", "data": f"s3://{KEY}/x", "hub_token": None}
    assert list(masked_settings(settings).values()) == ["***", "s3://***/x", None]
