"""What `kv_connector_extra_config` may say."""

import dataclasses
import os
from typing import Any

_MOST = 1e6  # GiB or seconds


@dataclasses.dataclass(frozen=True)
class Settings:
    address: str | list[str] = ""
    """The daemon's, or one for each worker."""
    identity: str = ""
    """Stands for the weights, in place of their files."""
    device_gib: float = 0
    host_gib: float = 8
    disk_gib: float = 0
    timeout_s: float = 1

    @classmethod
    def read(cls, given: dict[str, Any], num_workers: int) -> "Settings":
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(given) - set(names)):
            raise ValueError(f"attnd's connector has no setting {unknown[0]!r}; it has {', '.join(names)}")
        settings = dataclasses.replace(cls(os.environ.get("ATTND_ADDRESS", "")), **given)
        for name in ("device_gib", "host_gib", "disk_gib", "timeout_s"):
            value = getattr(settings, name)
            if type(value) not in (int, float) or not 0 <= value <= _MOST:
                raise ValueError(f"{name} is {value!r}; use a number from 0 to {_MOST:,.0f}")
        if not settings.timeout_s:
            raise ValueError("timeout_s is 0; use a positive number")
        if not isinstance(settings.identity, str):
            raise ValueError(f"identity is {settings.identity!r}; use a string")
        addresses = (
            settings.address if isinstance(settings.address, list) else [settings.address] * num_workers
        )
        if len(addresses) != num_workers:
            raise ValueError(f"address has {len(addresses)} entries for {num_workers} workers")
        return dataclasses.replace(settings, address=[_unix_address(address) for address in addresses])


def _unix_address(address: object) -> str:
    if not isinstance(address, str) or not address.strip().startswith("unix:"):
        raise ValueError(
            f"address is {address!r}; attnd's connector maps the daemon's memory, so give it unix:PATH, "
            "in kv_connector_extra_config or in ATTND_ADDRESS"
        )
    return address.strip()
