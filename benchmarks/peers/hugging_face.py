"""Hugging Face `datasets`, in a `DataLoader` with the padding collator of `transformers`."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from tokenizers import Tokenizer, models
from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast, logging

from benchmarks.plain import stock_loader
from benchmarks.real_workloads import Uneven

datasets.disable_progress_bars()
logging.set_verbosity_error()


def write(folder: Path, workload: Uneven) -> None:
    rows = range(workload.rows)
    table = pa.table({"input_ids": list(map(workload.row, rows)), "label": rows})
    datasets.Dataset(table).save_to_disk(folder)


def loader(folder: Path, workload: Uneven, format: str | None, num_workers: int) -> Iterable[Any]:
    dataset = datasets.load_from_disk(folder).with_format(format)
    words = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))
    collator = DataCollatorWithPadding(PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"))
    return stock_loader(dataset, workload, num_workers, shuffle=True, collate_fn=partial(_collate, collator))


def _collate(collator: DataCollatorWithPadding, rows: list[Any]) -> dict[str, Any]:
    batch = collator(rows)
    return {"input_ids": batch["input_ids"], "input_ids_mask": batch["attention_mask"], "label": batch["labels"]}
