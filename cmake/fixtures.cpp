#include "fixtures.h"

const char* reloom_fixtures_path() { return RELOOM_FIXTURES_PATH; }
