// Writes a series of words, or checks it if there is a verdict to give. One work item takes one word.
kernel void pattern(global uchar *buffer, global uchar *verdict, ulong offset, ulong verdict_offset, ulong len,
                    ulong seed, ulong step, ulong multiplier) {
    ulong index = get_global_id(0), start = index * 8, word = (seed + index * step) * multiplier;
    if (start >= len) return;
    global uchar *bytes = buffer + offset + start;
    bool wrong = false;
    if (len - start >= 8 && offset % 8 == 0) {
        if (verdict) wrong = *(global ulong *)bytes != word;
        else *(global ulong *)bytes = word;
    } else {
        for (ulong at = 0; at < 8 && at < len - start; at++, word >>= 8) {
            if (verdict) wrong |= bytes[at] != (uchar)word;
            else bytes[at] = (uchar)word;
        }
    }
    if (wrong) *(global ulong *)(verdict + verdict_offset) = seed;
}
