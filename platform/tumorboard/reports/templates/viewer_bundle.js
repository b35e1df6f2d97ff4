{% include "charts.js" %}

{% include "requests.js" %}

{% include "viewer_loaders.js" %}

{% include "viewer_viewport.js" %}

{% include "viewer_strip.js" %}

{% include "viewer_result.js" %}

{% include "viewer.js" %}
