/* The text of --help, made from the tables of commands, options and operators. */
#pragma once

#include "cli/command.h"

#include <stdio.h>

/* `commands` ends with null. */
void help_print_overview(const cli_command *const *commands, FILE *to);
void help_print_command(const cli_command *command);
