"""The fine-tuning examples do what they show."""

import numpy as np
import onnx

from examples import finetune_minilm, finetune_onnx
from tests.onnx_ext.graphs import parse_model, sample_normal


def test_finetuning_raises_the_accuracy_in_onnx_runtime(tmp_path):
    before, after = finetune_onnx.run_example(tmp_path)
    assert 0.5 < before < after - 0.1
    assert after > 0.9


def test_finetuning_a_sentence_encoder_raises_its_accuracy_in_onnx_runtime(tmp_path):
    # A substitute for MiniLM: every noun has a vector, and each position has a matrix.
    encoder = parse_model(
        """(int64[n,8] ids, int64[n,8] mask) => (float[n,8,16] tokens) {
            a = Gather(words, ids)
            tokens = Einsum<equation="nsi,sio->nso">(a, projections)
        }""",
        words=sample_normal(len(finetune_minilm.NOUNS) + 1, 16)
        * np.sign(np.arange(49, dtype="f"))[:, None],
        projections=sample_normal(8, 16, 16, seed=1) / 4,
    )
    token_ids = {noun: token_id for token_id, noun in enumerate(finetune_minilm.NOUNS, start=1)}

    def tokenize_sentences(sentences):
        rows = [[token_ids.get(word, 0) for word in text.strip(".").split()] for text in sentences]
        ids = np.array([row + [0] * (8 - len(row)) for row in rows])
        return [ids, np.sign(ids)]

    before, after = tmp_path / "before.onnx", tmp_path / "after.onnx"
    onnx.save(encoder, before)
    finetune_minilm.finetune_encoder(
        before, after, tokenize_sentences, steps=250, learning_rate=2e-2
    )
    assert finetune_minilm.measure_runtime_accuracy(before, tokenize_sentences) < 0.7
    assert finetune_minilm.measure_runtime_accuracy(after, tokenize_sentences) > 0.9


def test_held_out_sentences_share_no_noun_or_verb_with_the_others():
    training, held_out = (
        set(
            " ".join(finetune_minilm.make_sentences(500, held_out=x, seed=0))
            .replace(".", "")
            .split()
        )
        for x in (False, True)
    )
    assert training & held_out == {"The", "the", "was", "by"}
