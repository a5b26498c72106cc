#pragma once

namespace reloom {

// In a task of a Runner that has been told to stop, throws Cancelled. On a slow file system, one
// task's reads can take many seconds.
void stop_point();

}  // namespace reloom
