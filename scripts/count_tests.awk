# Totals the test cases in CTest's JUnit reports. A program that prints no cmocka cases counts as one.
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
    if (broken > 0)
        print "failed: " program " (" broken ")"
    if (left_out > 0)
        print "skipped: " program " (" left_out ")"
    passed += ok
    failed += broken
    skipped += left_out
}
END {
    printf "%d passed, %d failed, %d skipped\n", passed, failed, skipped
    exit failed > 0
}

function at_least_one(count) {
    return count > 0 ? count : 1
}
