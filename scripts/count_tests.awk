# Totals the test cases in CTest's JUnit reports. A program that prints no cmocka cases counts as one.
# pytest's reports have totals of their own.
match($0, /<testsuite name="pytest"[^>]*/) {
    totals = substr($0, RSTART, RLENGTH)
    broken = attribute(totals, "failures") + attribute(totals, "errors")
    left_out = attribute(totals, "skipped")
    add(FILENAME, attribute(totals, "tests") - broken - left_out, broken, left_out)
    nextfile
}
/<testcase / {
    split($0, quoted, "\"")
    program = quoted[2]
    succeeded = /status="run"/
    cannot_run = started = ok = left_out = 0
}
/<skipped message="SKIP_RETURN_CODE/ { cannot_run = 1 }
/\[ RUN      \] / { started++ }
/\[       OK \] / { ok++ }
/\[  SKIPPED \] [0-9]+ test\(s\)/ { left_out += $4 }
/<\/testcase>/ {
    broken = started - ok - left_out
    if (cannot_run) {
        broken = 0
        left_out = at_least_one(left_out)
    } else if (!succeeded) {
        broken = at_least_one(broken)
    } else if (started == 0) {
        ok = 1
    }
    if (require_gpu == 1 && left_out > 0 && (cannot_run || program ~ /^gpu_/)) {
        broken += left_out
        left_out = 0
    }
    add(program, ok, broken, left_out)
}
END {
    printf "%d passed, %d failed, %d skipped\n", passed, failed, skipped
    exit failed > 0
}

function at_least_one(count) {
    return count > 0 ? count : 1
}

function attribute(tag, name) {
    match(tag, " " name "=\"[0-9]+")
    return substr(tag, RSTART + length(name) + 3, RLENGTH - length(name) - 3) + 0
}

function add(name, ok, broken, left_out) {
    if (broken > 0)
        print "failed: " name " (" broken ")"
    if (left_out > 0)
        print "skipped: " name " (" left_out ")"
    passed += ok
    failed += broken
    skipped += left_out
}
