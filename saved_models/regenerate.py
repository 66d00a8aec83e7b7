"""Train the shipped models from scratch, and replace them and `models.config`."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from tfnetlocal.bayes.training import train_classifier
from tfnetlocal.core.served import Servable
from tfnetlocal.core.storage.atomic import PARTIAL_PREFIX, write_file
from tfnetlocal.networks import catalog
from tfnetlocal.serving.exporting import export
from tfnetlocal.workflows.family.explore import explore
from tfnetlocal.workflows.fit.fit import fit

HERE = Path(__file__).parent
MODELS: dict[str, Callable[[], Servable]] = {
    "elegant": lambda: fit(catalog.elegant()),
    "fritz": lambda: fit(catalog.fritz()),
    "kcbs": lambda: train_classifier(5, samples=2000),
    "triangle": lambda: explore(
        catalog.correlators, e1=(-1, 1), e2=("-1/3", 1), e3=(-1, 1), points=300
    ),
}
ENTRY = """\
  config {{
    name: "{name}"
    base_path: "/models/{name}"
    model_platform: "tensorflow"
  }}
"""


def main() -> None:
    for name, train in MODELS.items():
        print(result := train(), end="\n\n", flush=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=HERE) as temporary_directory:
            fresh, shipped = export(result, temporary_directory), HERE / name / "1"
            shipped.parent.mkdir(exist_ok=True)
            shutil.rmtree(shipped, ignore_errors=True)
            fresh.rename(shipped)
    entries = "".join(ENTRY.format(name=name) for name in MODELS)
    write_file(
        HERE / "models.config", f"model_config_list {{\n{entries}}}\n".encode(), replace=True
    )


if __name__ == "__main__":
    main()
