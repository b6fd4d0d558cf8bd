"""Running a model file on another machine: over ssh, or on Android over adb."""
