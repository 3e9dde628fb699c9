"""`doctor`: checking the installation and the machine."""

from tunesmith.reports.doctor import Diagnosis, diagnose


def doctor() -> Diagnosis:
    """Check the installation, the devices, memory, disk and the Hub, and name each remedy."""
    return diagnose()
