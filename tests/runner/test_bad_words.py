import jax.numpy as jnp
import numpy as np

from vllm_ironwood.runner.device.sampling.words import Words


def test_the_flags_ban_just_what_would_complete_a_word_whether_stepped_or_resumed():
    rng = np.random.default_rng(0)
    words = [rng.integers(3, size=length).tolist() for length in (2, 3, 3, 4, 5)]
    output = []
    stepped = Words.of(words, output=[], capacity=17)
    bans = 0
    for token in rng.integers(3, size=40).tolist():
        output.append(token)
        stepped = stepped.after(jnp.array([[token]]), sampled=True)
        banned = {word[-1] for word in words if output[-(len(word) - 1) :] == word[:-1]}
        bans += len(banned)
        assert np.array_equal(stepped.reached, Words.of(words, output=output, capacity=17).reached)
        assert set(np.flatnonzero(stepped.rule_out(jnp.zeros((1, 3)), jnp.arange(3), applies=True)[0])) == banned
    assert bans > 10
