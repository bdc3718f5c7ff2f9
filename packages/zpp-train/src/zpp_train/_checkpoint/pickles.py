"""Reading a file of `torch.save` that names classes, without importing or running any of them."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from zpp_train._checkpoint.format import pack, unpack


class StandIn:
    """Replaces an unpickled object whose class is not torch's, and keeps only its attributes."""

    def __init__(self, *_: object) -> None:
        self.attributes: Any = None

    def __setstate__(self, state: object) -> None:
        self.attributes = state


def read_pickle(path: Path) -> Any:
    """Load a `torch.save` file. Its tensors are mapped, and take no memory until they are read."""
    if not path.is_file():
        raise ValueError(f"{path} is missing; the files of all nodes must be in one folder")
    try:
        _verify(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: Any = [(_STAND_INS.get(name, StandIn), name) for name in names]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is cut short, damaged, or not torch.save's ({error})") from None
    except pickle.UnpicklingError:
        raise ValueError(f"{path} holds objects that only their own code could load") from None
    except PermissionError:
        raise
    except Exception as error:  # Foreign bytes can make torch's reader raise anything.
        raise ValueError(f"{path} is not a file that torch can read ({error!r})") from None


def saved_name(path: Path) -> str:
    """The stem of the name under which torch wrote it, or "archive" if torch got no name."""
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()[0].partition("/")[0]


def is_plain(value: object) -> bool:
    """Whether `value` holds no `StandIn` or other object that a checkpoint could not load."""
    try:
        unpack(pack(value))
    except pickle.PickleError:
        return False
    return True


def _verify(path: Path) -> None:
    """Check the archive's CRCs, which torch writes (unless told to write zeros) but never reads."""
    with zipfile.ZipFile(path) as archive:
        for member in (each for each in archive.infolist() if each.CRC):
            with archive.open(member) as file:
                while file.read(1 << 24):
                    pass


def _plain_dict(*_: object) -> dict[Any, Any]:
    return {}


# torch's reader puts items only into real dicts.
_STAND_INS = {"collections.defaultdict": _plain_dict}
