"""Token-level PPO with a KL penalty tunes a language model to please a sentiment classifier."""

import argparse
import copy
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import pyacrl
from pyacrl import losses

POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TRAINING_SUBJECTS = ("movie", "book", "food", "hotel", "service", "game", "plot", "album")
HELD_OUT_SUBJECTS = ("concert", "laptop", "ending", "flight")
FORMS = ("The {} was", "This {} is", "I thought the {}", "Honestly, the {}")


class Rollout(NamedTuple):
    tokens: Tensor  # [batch, prompt + reply], with the prompts padded on the left
    is_real: Tensor  # False for padding
    mask: Tensor  # the last columns of that. From here on, all are [batch, reply]
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor


class Policy(nn.Module):
    """A language model with a value head. A state is the text so far, and an action is a token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.value_head = model, nn.Linear(model.config.hidden_size, 1)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)
        self.eval()  # dropout would move the probability ratios

    def forward(self, tokens: Tensor, is_real: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The log-probability of each of the last `length` tokens, and the value before it."""
        positions = (is_real.cumsum(1) - 1).clamp(min=0)
        outputs = self.model.base_model(tokens, attention_mask=is_real, position_ids=positions)
        states = outputs.last_hidden_state[:, -length - 1 : -1]
        log_probs = self.model.lm_head(states).log_softmax(-1).gather(-1, tokens[:, -length:, None])
        return log_probs.squeeze(-1), self.value_head(states).squeeze(-1)


@torch.no_grad()
def collect(
    policy: Policy,
    reference: Policy,
    prompts: Any,
    judge: Callable[[Tensor], Tensor],
    kl_coef: float = 0.05,
    length: int = 12,
) -> tuple[Rollout, Tensor, Tensor]:
    """Samples a reply to each prompt. Also returns each one's score and KL from the reference."""
    end = policy.model.config.eos_token_id
    tokens = policy.model.generate(
        **prompts, do_sample=True, top_k=0, max_new_tokens=length, pad_token_id=end
    )
    is_end = tokens[:, prompts["input_ids"].shape[1] :] == end
    mask = is_end.cumsum(1) - is_end.long() == 0  # up to and including the first end token
    is_real, length = torch.cat([prompts["attention_mask"].bool(), mask], 1), mask.shape[1]
    log_probs, values = policy(tokens, is_real, length)
    log_ratios = (log_probs - reference(tokens, is_real, length)[0]) * mask

    scores = judge(tokens)
    is_last = torch.arange(length) == mask.sum(1, keepdim=True) - 1
    rewards = scores[:, None] * is_last - kl_coef * log_ratios
    advantages, returns = pyacrl.gae(
        rewards.T, values.T, torch.zeros_like(scores), is_last.T, gamma=1.0, gae_lambda=0.95
    )
    advantages = losses.standardize(advantages.T, mask)
    return (
        Rollout(tokens, is_real, mask, log_probs, advantages, returns.T),
        scores,
        log_ratios.sum(1),
    )


def update(policy: Policy, optimizer: torch.optim.Optimizer, rollout: Rollout) -> None:
    for rows in torch.randperm(len(rollout.tokens)).chunk(2):
        tokens, is_real, mask, old_log_probs, advantages, returns = (x[rows] for x in rollout)
        log_probs, values = policy(tokens, is_real, mask.shape[1])
        loss = losses.clipped_surrogate_loss(log_probs, old_log_probs, advantages, 0.2, mask)
        loss = loss + 0.1 * losses.value_loss(values, returns, mask=mask)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()


def tune(iterations: int = 30, kl_coef: float = 0.05, seed: int = 0) -> dict[str, Any]:
    """Prints its progress, and returns how the model does before and after."""
    random.seed(seed)
    torch.manual_seed(seed)

    tokenizer = AutoTokenizer.from_pretrained(POLICY, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    policy = Policy(AutoModelForCausalLM.from_pretrained(POLICY))
    policy.model.get_input_embeddings().requires_grad_(False)  # half of all the weights
    reference = copy.deepcopy(policy)
    optimizer = torch.optim.Adam(policy.parameters(), lr=5e-5, fused=True)
    classifier = pipeline("text-classification", JUDGE, device="cpu", batch_size=32)

    def judge(tokens: Tensor) -> Tensor:
        """The probability that each text is positive."""
        verdicts = classifier(tokenizer.batch_decode(tokens, skip_special_tokens=True))
        return torch.tensor(
            [v["score"] if v["label"] == "POSITIVE" else 1 - v["score"] for v in verdicts]
        )

    def play(subjects: tuple[str, ...], count: int) -> tuple[Rollout, Tensor, Tensor]:
        texts = [form.format(subject) for form in FORMS for subject in subjects]
        prompts = tokenizer(random.choices(texts, k=count), padding=True, return_tensors="pt")
        return collect(policy, reference, prompts, judge, kl_coef)

    def report(when: str, count: int = 256) -> dict[str, Any]:
        rollout, *measured = play(HELD_OUT_SUBJECTS, count)
        reward, kl = ((x.mean().item(), x.std().item() / count**0.5) for x in measured)
        samples = tokenizer.batch_decode(rollout.tokens[:4], skip_special_tokens=True)
        said = "{}: reward {:.3f} +/- {:.3f}, KL {:.3f} +/- {:.3f} nats a reply"
        print(said.format(when, *reward, *kl), *map(repr, samples), sep="\n  ")
        return {"reward": reward, "kl": kl, "sample": samples[0]}

    before = report("before")
    for iteration in range(1, iterations + 1):
        rollout, scores, kl = play(TRAINING_SUBJECTS, 32)
        update(policy, optimizer, rollout)
        print(f"{iteration:3}  reward {scores.mean():.3f}  KL {kl.mean():.2f}", flush=True)
    return {"before": before, "after": report("after")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--iterations", type=int, help="each of 32 replies (default: 30)")
    parser.add_argument("--kl-coef", type=float, help="(default: 0.05)")
    parser.add_argument("--seed", type=int, help="(default: 0)")
    tune(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
