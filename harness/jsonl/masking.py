"""Keeps the secrets of a command line or a config out of the log."""

import re
from collections.abc import Iterable

MASK = "***"
# The name's last word decides, so --hf_token is a secret and --max_tokens and --tokenizer are not.
SECRET_NAME = re.compile(
    r"((?<!(?:eos|bos|pad|unk|sep|cls)_)token|secrets?|passwords?|passwd|passphrase|credentials?|api[-_]?keys?|authorization|webhook(_url)?"
    r"|(^|[-_.])(key|pass|pwd|auth|pat))$",
    re.IGNORECASE,
)
ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)(=|["']\s*:\s*["'])""")
PASSWORD_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")
# Keys that their issuers made recognisable, from Hugging Face's to Databricks', and standard forms.
KNOWN_KEY = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{30,}|gh[pousr]_\w{30,}|wandb_v1_\w+|A[KS]IA[A-Z0-9]{16}"
    r"|(github_pat_|glpat-|xox[abp]-|AIza)[\w-]{20,}|dapi[0-9a-f]{32}|eyJ[\w-]{8,}\.eyJ[\w.-]+)\b"
    r"|(?<=Bearer )[^\s\"']+|(?<=PRIVATE KEY-----)[\s\S]+"
)


def mask(argv: Iterable[str]) -> list[str]:
    masked = []
    follows_secret_flag = False
    for word in argv:
        masked.append(MASK if follows_secret_flag and not word.startswith("--") else _mask_within(word))
        follows_secret_flag = word.startswith("-") and "=" not in word and bool(SECRET_NAME.search(word))
    return masked


def _mask_within(word: str) -> str:
    word = KNOWN_KEY.sub(MASK, PASSWORD_IN_URL.sub(MASK, word))
    for found in ASSIGNMENT.finditer(word):
        if SECRET_NAME.search(found[1]):
            return word[: found.end()] + MASK
    return word
