import os


def descriptors_under(folder):
    """The open files in one folder. A count of all would change whenever another test's garbage is collected."""
    with os.scandir("/proc/self/fd") as entries:
        targets = [os.path.realpath(entry.path) for entry in entries]
    return [path for path in targets if path.startswith(str(folder))]
