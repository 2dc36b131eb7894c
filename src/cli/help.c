#include "cli/help.h"

#include "manifest/call.h"

void help_print_overview(const cli_command *const *commands, FILE *to) {
    fputs("dgjit compiles, caches and runs GPU kernels for LLM serving.\n\n"
          "Usage: dgjit COMMAND [options]\n"
          "       dgjit --version\n\n"
          "Commands:\n",
          to);
    for (; *commands; commands++)
        fprintf(to, "  %-8s %s\n", (*commands)->name, (*commands)->summary);
    fputs("\nEvery command has --help. Exit status: 0 done, 1 failed, 2 bad input or a call that is not served.\n", to);
}

static void print_option(const cli_option *option) {
    char spelling[64];
    snprintf(spelling, sizeof spelling, "--%s %s", option->name, option->value_name ? option->value_name : "");
    if (option->letter)
        printf("  -%c, %-18s %s\n", option->letter, spelling, option->help);
    else
        printf("      %-18s %s\n", spelling, option->help);
}

static void print_operator(const op_definition *op) {
    printf("\n  %s: %s\n", op->name, op->summary);
    call_builder defaults;
    call_begin(&defaults, op->name);
    for (const op_field *field = op->fields; field->name; field++) {
        text line = {0};
        text_printf(&line, "    %-14s %s [", field->name, field->help);
        field_format_accepted(field, &line);
        text_printf(&line, field->required ? "; required" : "; default ");
        if (!field->required)
            call_format_value(&defaults.range, field, &line);
        text_printf(&line, "]\n");
        cli_print(&line);
    }
}

void help_print_command(const cli_command *command) {
    printf("Usage: dgjit %s %s\n\n%s\n", command->name, command->usage, command->summary);
    if (command->details)
        printf("\n%s\n", command->details);
    printf("\nOptions:\n");
    for (const cli_option *option = command->options; option->name; option++)
        print_option(option);
    print_option(&(cli_option){"help", 'h', NULL, "Print this help"});
    if (!command->takes_calls)
        return;
    printf("\nA call is written OP key=value ..., such as: fp8_dense m=16 n=4096 k=7168\n\nOperators:\n");
    for (const op_definition *const *op = all_operators; *op; op++)
        print_operator(*op);
}
