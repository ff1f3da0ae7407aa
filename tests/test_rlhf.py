"""The RLHF example, on a tiny language model of random weights."""

import copy
import runpy
from pathlib import Path

import pytest
import torch

END, GOOD = 0, 3


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("transformers")
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "rlhf.py"))


@pytest.fixture
def policy(example):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 6, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 1}
    config = GPT2Config(**sizes, bos_token_id=END, eos_token_id=END, initializer_range=0.2)
    return example["Policy"](GPT2LMHeadModel(config))


def play(example, policy, reference):
    tokens = torch.tensor([[END, 1], [1, 2]] * 32)
    prompts = {"input_ids": tokens, "attention_mask": (tokens != END).long()}
    return example["collect"](policy, reference, prompts, judge, 0.05, 4)


def judge(tokens):
    return (tokens == GOOD).sum(1) / 4


def test_padding_changes_no_log_probability(example, policy):
    rollout, _, kl = play(example, policy, policy)
    assert not kl.any()
    assert not rollout.mask.all()
    for tokens, is_real, mask, log_probs, *_ in zip(*rollout, strict=True):
        text, count = tokens[is_real], mask.sum()
        assert END not in text[:-1]
        alone = policy.model(text[None]).logits[0, :-1].log_softmax(-1).gather(1, text[1:, None])
        torch.testing.assert_close(log_probs[mask], alone[-count:, 0])


def test_the_model_learns_what_the_judge_likes(example, policy):
    reference, optimizer = copy.deepcopy(policy), torch.optim.Adam(policy.parameters(), 1e-2)
    history = []
    for _ in range(20):
        rollout, scores, kl = play(example, policy, reference)
        example["update"](policy, optimizer, rollout)
        history.append(scores.mean())
    assert history[0] < 0.4 < 0.8 < history[-1]
    assert kl.mean() > 1
