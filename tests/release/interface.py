"""Describe, as plain data, what programs are written against: the public names and the commands' flags."""

import argparse
import dataclasses
import inspect
from importlib import import_module
from unittest import mock

MODULES = ["lightning_latents", "lightning_latents.transforms", "lightning_latents.pytorch_lightning"]
TOOLS = ["inspect", "verify", "stats", "pack", "trace", "plan", "bench"]
_PROTOCOLS = ["__call__", "__enter__", "__exit__", "__getitem__", "__getitems__", "__iter__", "__len__"]


def describe_interface():
    names = {}
    for module in MODULES:
        for name in import_module(module).__all__:
            names[f"{module}.{name}"] = describe_name(f"{module}.{name}")
    return {"names": names, "commands": {command: describe_command(command) for command in [*TOOLS, "demo"]}}


def public_object(path):
    module_name, _, name = path.rpartition(".")
    module = import_module(module_name)
    assert name in module.__all__, f"{module_name} does not export {name}."
    return getattr(module, name)


def describe_name(path):
    value = public_object(path)
    if not inspect.isclass(value):
        return {"parameters": parameters_of(value)}
    ours = [base for base in value.__mro__ if base.__module__.startswith("lightning_latents")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_") or name in _PROTOCOLS}
    if dataclasses.is_dataclass(value):
        names |= {field.name for field in dataclasses.fields(value)}
    members = {name: describe_member(value, name) for name in sorted(names)}
    if inspect.isfunction(value.__init__):  # That of a built-in base shows no true parameters.
        members["__init__"] = parameters_of(value.__init__)
    return {"bases": public_bases(value), "members": members}


def public_bases(cls):
    """The classes that a program may rely on in `isinstance` and `except`: its package, and its name."""
    bases = []
    for base in cls.__mro__[1:-1]:
        package = base.__module__.partition(".")[0]
        if package == "lightning_latents":
            is_public = base.__name__ in import_module(package).__all__
        else:
            is_public = package == "builtins" or base.__name__.endswith(("DataLoader", "Dataset", "Module", "Callback"))
        if is_public:
            bases.append(f"{package}.{base.__name__}")
    return bases


def describe_member(cls, name):
    """A method's parameters, or "attribute" for what is read without a call, or None if there is no such member."""
    if inspect.isroutine(getattr(cls, name, None)) and callable(getattr(cls, name)):
        return parameters_of(getattr(cls, name))
    is_declared = any(name in vars(base).get("__annotations__", {}) for base in cls.__mro__)
    return "attribute" if hasattr(cls, name) or is_declared else None


def parameters_of(function):
    """`[name, kind]` for each parameter, followed by its default's `repr` if it has one."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        entry = [parameter.name, parameter.kind.description]
        if parameter.default is not parameter.empty:
            entry.append(repr(parameter.default))
        parameters.append(entry)
    return parameters


class _AboutToParse(Exception):
    """Carries a command's finished parser out of its `main`."""


def describe_command(command):
    """What each flag and each positional argument takes. The latter are named by their place."""
    arguments = {}
    places = 0
    for action in _parser_of(command)._actions:
        names = action.option_strings
        if not names:
            places += 1
            names = [f"argument {places}"]
        for name in names:
            arguments[name] = {
                "nargs": action.nargs,
                "default": repr(action.default),
                "required": action.required,
                "choices": action.choices and list(action.choices),
            }
    return arguments


def _parser_of(command):
    def stop(parser, *_):
        raise _AboutToParse(parser)

    is_demo = command == "demo"
    main = import_module("lightning_latents.demo.__main__" if is_demo else "lightning_latents.cli").main
    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
            main([] if is_demo else [command])
    except _AboutToParse as stopped:
        parser = stopped.args[0]
    if is_demo:
        return parser
    commands = next(action for action in parser._actions if isinstance(action.choices, dict))
    return commands.choices[command]
