import os

from tests.support.ranks import PRELOADED

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
PRELOADED.append("deepspeed")
