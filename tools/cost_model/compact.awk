# Turns the sorted rows of `dgjit bench --sweep --csv` into the form that timings.c reads, but for its first line.
BEGIN { FS = "," }
/^#|^suite,/ || NF != 6 { next }
{
    call = $1 " " $2
    names = values = $3
    gsub(/=[0-9]+/, "", names)
    gsub(/[a-z_]+=/, "", values)
    last = split(values, value, " ")
    for (first = 1; call == call_before && first < last && value[first] == before[first]; first++)
        continue
    line = ""
    for (i = first; i <= last; i++)
        line = line (before[i] = value[i]) " "
    if (call_before == "")
        print names
    if (call != call_before)
        print call
    call_before = call
    print line sprintf($5 < 9999 ? "%.4g" : "%.0f", $5) ($6 ? " *" : "")
}
