"""Events on disk, as an analysis file names them."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PositiveFloat, ValidationInfo, model_validator

from pyhf_neural.config.base import OneOrMany, Settings


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return (info.context or {}).get("folder", Path.cwd()) / path.expanduser()


File = Annotated[Path, AfterValidator(_beside_the_file)]


class Source(Settings):
    """Events on disk. A bare name, pattern or list stands for `files`."""

    files: OneOrMany[File] = Field(min_length=1)
    tree: str | None = None
    weight: str | None = None
    cut: str | None = None
    scale: PositiveFloat = 1.0
    cross_section: PositiveFloat | None = None
    sum_of_weights: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_files(cls, content: Any) -> Any:
        return {"files": content} if isinstance(content, str | list | Path) else content

    @model_validator(mode="after")
    def _sum_has_a_use(self) -> Self:
        if self.sum_of_weights and not self.cross_section:
            raise ValueError("sum_of_weights needs a cross_section")
        return self


class SampleConfig(Source):
    normfactor: str | None = None
    normsys: dict[str, tuple[PositiveFloat, PositiveFloat]] = {}
    regions: OneOrMany[str] = []
