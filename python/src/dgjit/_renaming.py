"""For functions that follow another library's signatures."""

import functools
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ._errors import Error

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")


def renames(**names: str) -> Callable[[Callable[_Params, _Result]], Callable[_Params, _Result]]:
    """Makes errors name the decorated function's arguments. Each keyword is dgjit's name for one."""
    # An error starts with the function, if C raised it, and then the argument.
    subject = re.compile(rf"^(dg_\w+: )?(?:shape\.)?({'|'.join(names)})\b")

    def decorate(function: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
        @functools.wraps(function)
        def renaming(*args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
            try:
                return function(*args, **kwargs)
            except Error as error:
                error.args = (subject.sub(lambda found: (found[1] or "") + names[found[2]], str(error)),)
                raise

        return renaming

    return decorate
