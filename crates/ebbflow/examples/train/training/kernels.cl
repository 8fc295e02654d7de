// Each matrix is a buffer, and the byte at which its values start. One work item takes one value of `out`.
#define MATRIX(name) global uchar *name##_buffer, ulong name##_offset
#define VALUES(name) ((global float *)(name##_buffer + name##_offset))

kernel void add_product(MATRIX(out), MATRIX(a), MATRIX(b), ulong scale, ulong columns, ulong depth,
                        ulong a_row, ulong a_column, ulong b_row, ulong b_column) {
    ulong index = get_global_id(0), row = index / columns, column = index % columns;
    float sum = 0;
    for (ulong k = 0; k < depth; k++) {
        sum += VALUES(a)[row * a_row + k * a_column] * VALUES(b)[k * b_row + column * b_column];
    }
    VALUES(out)[index] += as_float((uint)scale) * sum;
}

kernel void add_scaled(MATRIX(out), MATRIX(a), ulong scale) {
    VALUES(out)[get_global_id(0)] += as_float((uint)scale) * VALUES(a)[get_global_id(0)];
}

kernel void gate(MATRIX(out), MATRIX(a)) {
    if (VALUES(a)[get_global_id(0)] <= 0) VALUES(out)[get_global_id(0)] = 0;
}
