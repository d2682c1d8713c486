"""What a program must know to run an exported graph: its tensors and their meaning."""

import json
from dataclasses import asdict, dataclass

CONTRACT_KEY = "fidnet.contract"


@dataclass(frozen=True)
class TensorContract:
    """`shape` has a number or a name for each axis. `meaning` gives the unit and the scaling."""

    name: str
    shape: tuple[int | str, ...]
    meaning: str
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.name}, {self.dtype} ({', '.join(map(str, self.shape))}): {self.meaning}"


@dataclass(frozen=True)
class Contract:
    input: TensorContract
    output: TensorContract
    usage: str

    def __str__(self) -> str:
        return f"Input {self.input}\nOutput {self.output}\n{self.usage}"

    def to_metadata(self) -> dict[str, str]:
        return {CONTRACT_KEY: json.dumps(asdict(self))}
