"""Read and split a user's data as a run does, without a model or settings."""

from jouleroute.userdata import own, usable
from jouleroute.userdata.columns import Wanted


def load(
    data,
    test_data=None,
    shares=own.SHARES,
    seed=0,
    model_classes=None,
    label_map=None,
    encoding=None,
    **columns,
):
    wanted = Wanted(**{flag.removesuffix("_column"): name for flag, name in columns.items()})
    read = usable.read(data, test_data, wanted, encoding)
    return own.as_task(read, *own.classes_of(read, model_classes, label_map or {}), shares, seed)
