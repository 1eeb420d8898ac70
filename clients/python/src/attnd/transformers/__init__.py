"""Makes a Hugging Face model keep its KV in a daemon, and attend there.

    with attnd.launch() as client, attnd.transformers.attach(model, client):
        tokens = model.generate(**inputs)

Whatever the daemon cannot honour raises NotImplementedError; nothing is ignored.
"""

from ._attach import Attachment, attach
from ._past import Past

__all__ = ["Attachment", "Past", "attach"]
