"""The four fields of a packed batch."""

import numpy as np
import torch

from lightning_latents.dataset.batch.segments import segment_fields


def test_filling_is_a_sequence_of_its_own_and_an_empty_segment_is_none():
    fields = segment_fields(np.array([0, 0, 0, 2, 3]), np.array([2, 0, 1, 4, 1]), 4, 4)
    assert fields["segment_ids"].tolist() == [[1, 1, 3, 0], [0, 0, 0, 0], [4, 4, 4, 4], [5, 0, 0, 0]]
    assert fields["position_ids"].tolist() == [[0, 1, 0, 0], [0, 1, 2, 3], [0, 1, 2, 3], [0, 0, 1, 2]]
    assert fields["cu_seqlens"].tolist() == [0, 2, 3, 4, 8, 12, 13, 16]
    assert [value.dtype for value in list(fields.values())[:3]] == [torch.int64, torch.int64, torch.int32]
    assert (type(fields["max_seqlen"]), fields["max_seqlen"]) == (int, 4)


def test_a_batch_with_no_packs_has_no_sequences():
    fields = segment_fields(np.zeros(0, np.int64), np.zeros(0, np.int64), 0, 4)
    assert fields["segment_ids"].shape == fields["position_ids"].shape == (0, 4)
    assert (fields["cu_seqlens"].tolist(), fields["max_seqlen"]) == ([0], 0)
