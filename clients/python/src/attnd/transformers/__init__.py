"""Makes a Hugging Face model keep its KV in a daemon, and attend there.

    with attnd.launch() as client, attnd.transformers.attach(model, client):
        tokens = model.generate(**inputs)

Importing this also registers experts_implementation="attnd"; `attach_experts` has its other uses.
Whatever the daemon cannot honour raises NotImplementedError; nothing is ignored.
"""

from ._attach import Attachment, attach
from ._experts import AttachedExperts, attach_experts
from ._past import Past

__all__ = ["AttachedExperts", "Attachment", "Past", "attach", "attach_experts"]
