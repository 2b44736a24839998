"""The installed version of samestep."""

from importlib import metadata


def installed_version() -> str:
    try:
        return metadata.version("samestep")
    except metadata.PackageNotFoundError:  # a checkout that is only on the path
        return "0+unknown"
