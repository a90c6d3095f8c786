"""A reinforcement learning loop on the demo model: vLLM samples, transformers learns, and the weights go back.

    VLLM_PLUGINS=ironwood python examples/training/reinforce.py

The demo model answers from the facts in its prompt, and picks either of two that conflict. Here it is rewarded for
picking tea. The engine sleeps while the trainer works, as it would if the two shared their devices.
"""

import os
from random import Random

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that tensors reach the worker by reference
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from vllm import LLM, CompletionOutput, RequestOutput, SamplingParams

from vllm_ironwood.demo import MODEL_FOLDER, chats

STEPS = 5
PROMPTS = 8  # in a step
ANSWERS = 6  # to each prompt
LEARNING_RATE = 5e-4
LARGEST_GAP = 1e-3


def start_sampler() -> LLM:
    """The trainer supplies the weights. The checkpoint is FP8, and in that format they would be rounded on the way."""
    return LLM(
        str(MODEL_FOLDER),
        load_format="dummy",
        hf_overrides={"quantization_config": None},
        dtype="float32",
        enable_sleep_mode=True,
        max_num_seqs=8,
        max_num_batched_tokens=16,
        max_model_len=128,
    )


def load_trainer() -> torch.nn.Module:
    widened = FineGrainedFP8Config(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(MODEL_FOLDER, dtype=torch.float32, quantization_config=widened)


def question(rng: Random, *, tea_first: bool) -> list[dict[str, str]]:
    name = rng.choice(chats.NAMES)
    drinks = ["tea", rng.choice([drink for drink in chats.HABITS["drink"] if drink != "tea"])]
    facts = [chats.Fact(name, "drink", drink) for drink in (drinks if tea_first else drinks[::-1])]
    return [{"role": "user", "content": f"{facts[0].statement} {facts[1].statement} {facts[0].question}"}]


def reward(answer: CompletionOutput) -> float:
    return float(" tea" in answer.text)


def logprobs_of(trainer: torch.nn.Module, group: RequestOutput) -> list[torch.Tensor]:
    """Of each answer's tokens. Padding comes after them, so it changes none."""
    prompt = group.prompt_token_ids
    sequences = [torch.tensor([*prompt, *answer.token_ids]) for answer in group.outputs]
    token_ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    logits = trainer(input_ids=token_ids[:, :-1], use_cache=False).logits
    chosen = logits.log_softmax(-1).gather(-1, token_ids[:, 1:, None])[..., 0]
    return [own[len(prompt) - 1 : len(sequence) - 1] for own, sequence in zip(chosen, sequences, strict=True)]


def learn(trainer: torch.nn.Module, optimizer: torch.optim.Optimizer, groups: list[RequestOutput]) -> float:
    """One step of REINFORCE, against each prompt's mean reward. Return the largest gap between the two's logprobs."""
    gap = 0.0
    optimizer.zero_grad()
    for group in groups:
        rewards = torch.tensor([reward(answer) for answer in group.outputs])
        logprobs = logprobs_of(trainer, group)
        for answer, own in zip(group.outputs, logprobs, strict=True):
            sampled = [step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]
            gap = max(gap, (own.detach() - torch.tensor(sampled)).abs().max().item())
        loss = -((rewards - rewards.mean()) * torch.stack([own.sum() for own in logprobs])).mean()
        loss.backward()
    optimizer.step()
    return gap


def main() -> None:
    rng = Random(0)
    trainer = load_trainer()
    optimizer = torch.optim.Adam(trainer.parameters(), LEARNING_RATE)
    sampler = start_sampler()
    sampler.sleep(level=2)
    for step in range(STEPS):
        sampler.wake_up(tags=["weights"])
        sampler.collective_rpc("reload_weights", kwargs={"weights_iterator": trainer.named_parameters()})
        sampler.wake_up(tags=["kv_cache"])
        params = SamplingParams(n=ANSWERS, temperature=1, max_tokens=5, logprobs=0)
        questions = [question(rng, tea_first=index % 2 == 0) for index in range(PROMPTS)]
        groups = sampler.chat(questions, params, use_tqdm=False)
        sampler.sleep(level=2)

        gap = learn(trainer, optimizer, groups)
        mean = sum(reward(answer) for group in groups for answer in group.outputs) / (PROMPTS * ANSWERS)
        print(f"step {step}  reward {mean:.2f}  logprob gap {gap:.1e}  {groups[0].outputs[0].text!r}", flush=True)
        if gap >= LARGEST_GAP:
            raise SystemExit("The sampler and the trainer disagree.")


if __name__ == "__main__":
    main()
