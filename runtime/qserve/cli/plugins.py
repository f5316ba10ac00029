"""`qserve plugins`."""

from __future__ import annotations

import click

from qserve_core import Plugin, installed_plugins

from .terminal import one_line


def _facts(plugin: Plugin) -> dict[str, str]:
    declared = plugin.format
    dtypes = {device: ", ".join(plugin.dtype_policy(device).supported) for device in ("cpu", "cuda")}
    alike = dtypes["cpu"] == dtypes["cuda"]
    return {
        "types": ", ".join(declared.types),
        "tensors": ", ".join(declared.tensors),
        "dtypes": dtypes["cpu"] if alike else "; ".join(f"{device}: {names}" for device, names in dtypes.items()),
        "head": declared.head,
        "kernels": "; ".join(f"{backend}: {kernel}" for backend, kernel in declared.kernels.items()),
    }


@click.group(invoke_without_command=True)
@click.pass_context
def plugins(context: click.Context) -> None:
    """List the format plugins with what each declares, and any that failed to load."""
    if context.invoked_subcommand:
        return
    registry = installed_plugins()
    failures = dict(registry.failures)
    for name, plugin in registry.plugins.items():
        try:
            lines = [f"  {label:<8} {fact}" for label, fact in _facts(plugin).items()]
        except Exception as error:  # one broken plugin must not hide the others
            failures[name] = f"{type(error).__name__}: {error}"
            continue
        click.echo("\n".join(map(one_line, [f"{name} {plugin.version}: {plugin.format.summary}", *lines])))
    for name, reason in failures.items():
        click.echo(one_line(f"{name}: failed to load: {reason}"))


@plugins.command()
@click.argument("name")
@click.argument("model")
@click.option("--revision", help="The branch, tag or commit of a Hub repo.")
def check(name: str, model: str, revision: str | None) -> None:
    """Run the conformance kit on the plugin NAME, with MODEL, a checkpoint in its format."""
    from ..testing import run_checks

    failures: list[str] = []
    for result in run_checks(name, model, revision=revision):
        summary = "for the same reason" if result.summary in failures else result.summary
        failures += [result.summary] if result.failure else []
        click.echo(one_line(f"{'FAILED' if result.failure else 'ok':<7}{result.check:<9} {summary}"))
        for gap in result.unchecked:
            click.echo(one_line(f"{'':<17}not checked: {gap}"))
    if failures:
        raise click.ClickException(f"plugin {name} failed {len(failures)} of the checks")
