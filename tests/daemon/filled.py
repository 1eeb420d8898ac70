"""A cache that a test fills with random rows, and reads back."""

import itertools

from samples import normal

GQA = {"kind": "gqa", "datatype": "FP16", "num_pages": 64, "page_size": 4, "num_kv_heads": 3, "head_dim": 80}
MLA = {"kind": "mla", "datatype": "FP16", "num_pages": 64, "page_size": 4}
numbers = itertools.count()


class Cache:
    def __init__(self, daemon, config, **changes):
        self.daemon, self.name, self.config = daemon, f"cache{next(numbers)}", config | changes
        self.path = f"/v2/caches/{self.name}"
        daemon.call("PUT", self.path, self.config)

    def rows(self, *lengths):
        """Random rows for layers of these lengths, named as in a file."""
        gqa = (self.config.get("num_kv_heads"), self.config.get("head_dim"))
        parts = {"ckv": (512,), "kpe": (64,)} if self.config["kind"] == "mla" else {"k": gqa, "v": gqa}
        return {
            f"layers.{layer}.{part}": normal(length, *shape, datatype="FP16")
            for layer, length in enumerate(lengths)
            for part, shape in parts.items()
        }

    def append(self, seq, rows, start=0, **inputs):
        for layer in range(len(rows) // 2):
            own = {name.split(".")[2]: rows[name] for name in rows if name.startswith(f"layers.{layer}.")}
            where = {"seq_ids": [seq], "start_pos": [start]}
            self.daemon.infer("kv_append", own | where | inputs, {"cache": self.name, "layer": layer})

    def export(self, seq):
        return self.daemon.send("GET", f"{self.path}/sequences/{seq}/kv").body

    def load(self, seq, file):
        return self.daemon.call("PUT", f"{self.path}/sequences/{seq}/kv", file)

    def free_pages(self):
        return self.daemon.call("GET", self.path)["free_pages"]
