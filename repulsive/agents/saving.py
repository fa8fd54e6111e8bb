"""Each agent's ``save``, and ``load_agent``."""

from typing import Any

from repulsive.serialization import container
from repulsive.serialization.names import find_saved_name
from repulsive.serialization.objects import Decoder, Encoder

_KIND, _VERSION = "Agent", 2


class Saves:
    """Gives an agent its ``save``."""

    def save(self, path: container.FilePath) -> None:
        """Write all runs, with their experience, to one file, atomically.

        Args:
            path: The file's name. Its folder must exist. :func:`load_agent` reads it.
        """
        if find_saved_name(type(self)) is None:
            raise TypeError(
                f"only the library's own agents can be saved, not {type(self).__name__}"
            )
        encoder = Encoder()
        container.write(path, _KIND, _VERSION, {"agent": encoder.encode(self)}, encoder.tensors)


def load_agent(path: container.FilePath, like: Any = None) -> Any:
    """Read a saved agent, to act or to explore further. Nothing in the file is executed.

    Args:
        path: The file that an agent's ``save`` wrote.
        like: If the agent was given code of yours, such as a network or a schedule for epsilon:
            an agent made the same way. Only that code is taken from it.

    Raises:
        ValueError: If the file is damaged, or if code is needed and ``like`` lacks it.
    """
    saved = container.read(path, _KIND, _VERSION)
    return Decoder(path, saved.tensors).decode(saved.description["agent"], "agent", like)
