#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

void log_line(const char *format, ...) {
    char *message = NULL;
    va_list arguments;
    va_start(arguments, format);
    const int length = vasprintf(&message, format, arguments);
    va_end(arguments);
    if (length < 0)
        return;
    static char prefix[] = "dgjit: ", newline[] = "\n";
    const struct iovec pieces[] = {{prefix, sizeof prefix - 1}, {message, (size_t)length}, {newline, 1}};
    const ssize_t ignored = writev(STDERR_FILENO, pieces, 3);
    (void)ignored;
    free(message);
}
