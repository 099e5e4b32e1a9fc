import array
import struct

import kvatlas
import numpy as np
import pytest
import xxhash

TOKENS = [0, 1, 2**31 - 1, *range(100, 130)]


def test_hashes_are_xxh3_of_the_blocks_and_of_their_chain():
    expected = [xxhash.xxh3_64_intdigest(struct.pack("<8I", *TOKENS[at : at + 8]), 1337) for at in range(0, 32, 8)]
    assert kvatlas.local_hashes(TOKENS, 8) == expected
    for i in range(1, 4):
        expected[i] = xxhash.xxh3_64_intdigest(struct.pack("<2Q", expected[i - 1], expected[i]), 1337)
    assert kvatlas.sequence_hashes(TOKENS, 8) == expected


@pytest.mark.parametrize(
    "tokens",
    [
        tuple(TOKENS),
        iter(TOKENS),
        array.array("I", TOKENS),
        memoryview(array.array("q", TOKENS)),
        [np.int64(token) for token in TOKENS],
        *(np.array(TOKENS, dtype) for dtype in ("u4", "i4", "i8", "u8", ">u4")),
        *(np.array(TOKENS, dtype).repeat(2)[::2] for dtype in ("u4", "i8")),
        np.array(TOKENS[::-1])[::-1],
    ],
)
def test_every_kind_of_token_buffer_gives_the_same_hashes(tokens):
    assert kvatlas.local_hashes(tokens, 8) == kvatlas.local_hashes(TOKENS, 8)


def test_a_32_bit_array_is_read_in_place():
    def peak_kib():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    tokens = np.zeros(1 << 26, np.uint32)  # 256 MiB of pages that take no memory until they are written
    before = peak_kib()
    assert len(kvatlas.local_hashes(tokens, 1 << 20)) == 64
    assert peak_kib() - before < 64 << 10


def test_adapters_and_salts_keep_hashes_apart():
    scopes = [(None, None), ("a", None), (None, "a"), ("a", "b")]
    assert len({kvatlas.local_hashes(TOKENS, 8, *scope)[0] for scope in scopes}) == 4
    assert kvatlas.local_hashes(TOKENS, 8, lora_name="", cache_salt="") == kvatlas.local_hashes(TOKENS, 8)


def test_a_prompt_shorter_than_a_block_has_no_hashes():
    assert kvatlas.local_hashes([], 4) == kvatlas.sequence_hashes(np.arange(3), 4) == []
    assert len(kvatlas.local_hashes([2**32 - 1], 1)) == 1


@pytest.mark.parametrize("tokens", [[1, -1], [1, 2**32], [1, 2**70], np.array([1, -1], "i4"), np.array([1, 2**32])])
def test_a_token_out_of_range_is_refused_with_its_position(tokens):
    with pytest.raises(ValueError, match="position 1 is not from 0 to 4294967295"):
        kvatlas.local_hashes(tokens, 1)


@pytest.mark.parametrize("tokens", ["text", [1.5], [None], 7, None, np.ones(4)])
def test_what_is_not_integers_is_refused(tokens):
    with pytest.raises(TypeError):
        kvatlas.local_hashes(tokens, 1)


def test_a_bad_shape_or_block_size_is_refused():
    with pytest.raises(ValueError, match="1 dimension, not 2"):
        kvatlas.local_hashes(np.ones((2, 2), int), 1)
    for size in (0, -1, 2**40):
        with pytest.raises(ValueError, match="block_size must be from 1"):
            kvatlas.sequence_hashes(TOKENS, size)
