"""The layout of `--help`: plain text with the options in groups, so that no name is cut."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand


class GroupedHelp(TyperCommand):
    """A command whose help lists each option under the heading of its `rich_help_panel`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict(list)
        for parameter in self.get_params(ctx):
            parameter.show_envvar = False  # type: ignore[attr-defined]  # `serve` has one for each
            if record := parameter.get_help_record(ctx):
                if parameter.param_type_name == "argument":  # without its type in brackets
                    record = parameter.metavar or record[0], record[1]
                heading = getattr(parameter, "rich_help_panel", None)
                groups[heading or f"{parameter.param_type_name.title()}s"].append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=26)
