# cmake -S examples/c -B build/c -DTUNER_DB=build/demo.db && cmake --build build/c && build/c/example
cmake_minimum_required(VERSION 3.16)
project(example C)

find_program(TUNER tuner REQUIRED)
set(TUNER_DB "" CACHE FILEPATH "The log to ask; by default, the user's own")
set(TUNER_TARGET cpu CACHE STRING "cpu, or the name of the device that will run the program")
set(NETWORK "dense;m=128;n=768;k=768" CACHE STRING "A workload's words, or an ONNX file")
if(TUNER_DB)
  set(log --db "${TUNER_DB}")
endif()

# Always out of date, since the log may have a better schedule by now.
set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")
add_custom_target(ask_the_log
  COMMAND "${TUNER}" build ${NETWORK} -o "${generated}" --prefix net --target "${TUNER_TARGET}"
          --cc "${CMAKE_C_COMPILER}" ${log}
  BYPRODUCTS "${generated}/net.h" "${generated}/libnet.so"
  VERBATIM)

add_executable(example main.c)
add_dependencies(example ask_the_log)
target_include_directories(example PRIVATE "${generated}")
target_link_libraries(example "${generated}/libnet.so")
