# Defines ebbflow::ebbflow (shared), ebbflow::static and ebbflow::cnmem.
if(TARGET ebbflow::ebbflow)
  return()
endif()
get_filename_component(_ebbflow_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

function(_ebbflow_import target kind file)
  add_library(${target} ${kind} IMPORTED)
  set_target_properties(${target} PROPERTIES
    IMPORTED_LOCATION "${_ebbflow_prefix}/lib/${file}"
    INTERFACE_INCLUDE_DIRECTORIES "${_ebbflow_prefix}/include"
    ${ARGN})
endfunction()

_ebbflow_import(ebbflow::ebbflow SHARED libebbflow.so.@MAJOR@ IMPORTED_SONAME libebbflow.so.@MAJOR@)
_ebbflow_import(ebbflow::cnmem SHARED libcnmem.so.1 IMPORTED_SONAME libcnmem.so.1)
_ebbflow_import(ebbflow::static STATIC libebbflow.a)
set_property(TARGET ebbflow::static PROPERTY INTERFACE_LINK_LIBRARIES pthread dl m)
unset(_ebbflow_prefix)
