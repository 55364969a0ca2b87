from typing import Any

from lightning_selective.groups.named import Groups


class ClassGroups(Groups):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vars(self).update(vars(Groups.of_classes(*args, **kwargs)))
