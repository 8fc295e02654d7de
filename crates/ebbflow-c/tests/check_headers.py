"""Checks an installed prefix against the Rust source: the exported symbols, and their signatures, structures and codes.

The Rust declarations are written again as C after the header, where any difference is a compile error.
Usage: check_headers.py PREFIX
"""

import re
import subprocess
import sys
from pathlib import Path

CRATES = Path(__file__).resolve().parents[2]
COMMON = {"usize": "size_t", "u64": "uint64_t", "u8": "uint8_t", "c_int": "int", "c_uint": "unsigned"}
COMMON |= {"c_char": "char", "c_void": "void", "Pointer": "void *", "": "void"}
EBBFLOW = {"Text": "const char *", "RawStream": "ebbflow_stream"}
CNMEM = {"Status": "cnmemStatus_t", "AnyStatus": "cnmemStatus_t", "Stream": "cudaStream_t"}
CNMEM |= {"Device": "cnmemDevice_t", "libc::FILE": "FILE"}


def snake(name):
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


def c_type(rust, names):
    if wrapped := re.fullmatch(r"(?:Out|Handle)<(.*)>|\*mut (.*)", rust):
        return f"{c_type(wrapped[1] or wrapped[2], names)} *"
    if rust.startswith("*const "):
        return f"{c_type(rust.removeprefix('*const '), names)} const *"
    return (COMMON | names).get(rust) or f"ebbflow_{snake(rust)}"


def fields(text):
    return re.findall(r"(\w+): ([^,]+?)\s*(?:,|$)", text)


def restate(source, names, code_name):
    """The functions' names, and C that compiles only if the header agrees with `source`."""
    functions, lines = set(), []
    for name, arguments, result in re.findall(
        r'(?:no_mangle|apply\(exported)\)\]\s+[\w ]*"C" fn (\w+)\((.*?)\)(?: -> (.*?))? \{', source, re.S
    ):
        functions.add(name)
        types = ", ".join(c_type(kind, names) for _, kind in fields(arguments))
        lines.append(f"{c_type(result, names)} {name}({types or 'void'});")
    for name, body in re.findall(r"repr\(C\)\]\s+struct (\w+) \{(.*?)\}", source, re.S):
        theirs, ours = c_type(name, names), f"struct rust_{name}"
        lines.append(f"{ours} {{ {' '.join(f'{c_type(kind, names)} {field};' for field, kind in fields(body))} }};")
        facts = [f"sizeof({theirs}) == sizeof({ours})"]
        for field, kind in fields(body):
            facts.append(f"offsetof({theirs}, {field}) == offsetof({ours}, {field})")
            facts.append(f"_Generic((({theirs} *)0)->{field}, {c_type(kind, names)}: 1)")
        lines += [f'_Static_assert({fact}, "");' for fact in facts]
    codes = re.findall(r"(\w+) = (\d+)", re.search(r"enum Status \{(.*?)\}", source, re.S)[1])
    lines += [f'_Static_assert({code_name(snake(name).upper())} == {value}, "");' for name, value in codes]
    return functions, "\n".join(lines)


def check(prefix, crate, header, libraries, names, code_name):
    source = "".join(path.read_text() for path in (CRATES / crate / "src").glob("*.rs"))
    source += "".join(path.read_text() for path in (CRATES / crate / "src").glob("*/mod.rs"))
    functions, restated = restate(source, names, code_name)
    program = f"#include <stddef.h>\n#include <{header}>\n{restated}\n"
    compiler = ["cc", "-std=c11", "-Werror", "-fsyntax-only", f"-I{prefix}/include", "-xc", "-"]
    subprocess.run(compiler, input=program, text=True, check=True)

    text = re.sub(r"/\*.*?\*/", "", (prefix / "include" / header).read_text(), flags=re.S)
    lists = {header: set(re.findall(r"\b((?:ebbflow_|cnmem)\w+)\(", text))}
    for library in libraries:
        command = ["nm", "--defined-only", "-D" if library.endswith(".so") else "-g", prefix / "lib" / library]
        lists[library] = set(re.findall(r"^\w+ \w (\S+)$", subprocess.check_output(command, text=True), re.M))
    for place, found in lists.items():
        if found != functions:
            sys.exit(f"{place} and the Rust source differ in {sorted(found ^ functions)}")
    print(f"{header}: {len(functions)} functions match")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    ebbflow_code = lambda name: "EBBFLOW_OK" if name == "OK" else f"EBBFLOW_ERROR_{name}"  # noqa: E731
    check(root, "ebbflow-c", "ebbflow.h", ["libebbflow.so", "libebbflow.a"], EBBFLOW, ebbflow_code)
    check(root, "ebbflow-cnmem", "cnmem.h", ["libcnmem.so"], CNMEM, lambda name: f"CNMEM_STATUS_{name}")
