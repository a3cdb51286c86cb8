"""Print, as pip requirements, the lowest version that pyproject.toml allows of each dependency."""

from pathlib import Path

import tomllib

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for_users = [wanted for name in extras.keys() - {"test", "lint"} for wanted in extras[name]]
for requirement in sorted({*project["dependencies"], *for_users}):
    # lowest.yml has torch. pip would replace that build, whose version has a suffix.
    if ">=" in requirement and not requirement.startswith("torch>="):
        print(requirement.replace(">=", "=="))
