#pragma once

// Included ahead of every C++ test; see Tests.cmake.
const char* reloom_fixtures_path();

#define RELOOM_FIXTURES reloom_fixtures_path()
